"""A Python service whose time goes into one function. It ignores its arguments."""

import threading
import time


def parse_invoice(lines):
    total = 0
    for number in range(lines):
        total += number * number % 7
    return total


def handle_request():
    return parse_invoice(200_000)


if __name__ == "__main__":
    threading.Thread(target=time.sleep, args=[1e6], daemon=True).start()
    while True:
        handle_request()
