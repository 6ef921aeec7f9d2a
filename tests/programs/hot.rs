mod billing {
    #[inline(never)]
    pub fn parse_invoice() {
        let mut total = 0u64;
        loop {
            total = std::hint::black_box(total + 1);
        }
    }
}

fn main() {
    billing::parse_invoice()
}
