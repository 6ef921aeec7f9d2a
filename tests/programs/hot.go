package main

var total int

//go:noinline
func parseInvoice(lines int) (sum int) {
	for number := 0; number < lines; number++ {
		sum += number * number % 7
	}
	return
}

//go:noinline
func handleRequest() { total += parseInvoice(200000) }

func main() {
	for {
		handleRequest()
	}
}
