function parseInvoice(lines) {
  let sum = 0;
  for (let number = 0; number < lines; number++) sum = (sum + (number & 1023) * (number & 511) % 7) | 0;
  return sum;
}

let total = 0;
setInterval(function handleRequest() { total += parseInvoice(20_000_000); }, 0);
