namespace billing {
template <typename T> __attribute__((noinline)) T parse_invoice(volatile T &total) { for (;;) total = total + 1; }
}
int main() { volatile long total = 0; return billing::parse_invoice(total); }
