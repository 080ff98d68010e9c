/** For {@code Shop}'s {@code call}: old arrays that point to young objects. */
final class Ledger {
    /** How many cards lie between two entries of each page. The last page only pushes the others' cards along. */
    private static final int[] STRIDES = {1000, 200, 40, 5, 2, 1, 1};
    private static final int SLOTS_IN_A_CARD = 128;

    /** Each nearly fills a region of G1. */
    static Object[][] pages = new Object[STRIDES.length][];
    static Object entry;

    private Ledger() {}

    static String open(String unused) {
        for (int page = 0; page < pages.length; page++) {
            pages[page] = new Object[262_000];
        }
        return "ok";
    }

    static String post(String unused) {
        entry = new Object();
        for (int page = 0; page < pages.length; page++) {
            for (int slot = 0; slot < pages[page].length; slot += SLOTS_IN_A_CARD * STRIDES[page]) {
                pages[page][slot] = entry;
            }
        }
        return "ok";
    }

    /** Keeps storing new objects into random slots, and now and then replaces a page by a copy. */
    static String trade(String unused) {
        Shop.start(() -> {
            java.util.SplittableRandom random = new java.util.SplittableRandom(1);
            for (int round = 0; ; round++) {
                int page = random.nextInt(pages.length);
                pages[page][random.nextInt(pages[page].length / 16) * 16] = new long[round % 32];
                if (round % 200_000 == 0) {
                    pages[page] = pages[page].clone();
                }
            }
        });
        return "ok";
    }
}
