/** For {@code Shop}'s {@code call}: work on a thread that did not exist before. */
final class Clerk {
    private Clerk() {}

    static String sell(String index) throws InterruptedException {
        Shop.start(() -> Shop.orders[Integer.parseInt(index)].quantity++).join();
        return "ok";
    }
}
