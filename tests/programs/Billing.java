public class Billing {
  static volatile long total;

  static long parseInvoice(int lines) {
    long sum = 0;
    for (int number = 0; number < lines; number++) sum += (long) number * number % 7;
    return sum;
  }

  public static void main(String[] arguments) {
    System.out.println("ready");
    while (true) total += parseInvoice(200_000);
  }
}
