import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.SplittableRandom;
import java.util.concurrent.locks.LockSupport;

/**
 * Swaps the coins of {@code Bank.vault} for ever, and makes garbage. At any one moment every coin is in the vault, but
 * for the two of a swap. It answers each line of its input with the number of distinct coins.
 */
public final class Bank {
    static final int COINS = 200_000;

    static final class Coin {
        long value;
    }

    static final Coin[] vault = new Coin[COINS];
    /** Makes the heap large, and costs a walk little. */
    static final byte[][] ballast = new byte[256][200_000];
    static volatile Object garbage;

    private Bank() {}

    public static void main(String[] args) throws Exception {
        for (int i = 0; i < COINS; i++) {
            vault[i] = new Coin();
            vault[i].value = i;
        }
        Thread teller = new Thread(Bank::swap, "teller");
        teller.setDaemon(true);
        teller.start();
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        System.out.println("ready");
        while (input.readLine() != null) {
            boolean[] seen = new boolean[COINS];
            int distinct = 0;
            synchronized (Bank.class) {
                for (Coin coin : vault) {
                    distinct += seen[(int) coin.value] ? 0 : 1;
                    seen[(int) coin.value] = true;
                }
            }
            System.out.println(distinct);
        }
    }

    private static void swap() {
        SplittableRandom random = new SplittableRandom(1);
        while (true) {
            LockSupport.parkNanos(2_000_000);
            garbage = new byte[20_000];
            synchronized (Bank.class) {
                for (int swaps = 0; swaps < 10; swaps++) {
                    int one = random.nextInt(COINS);
                    int other = random.nextInt(COINS);
                    Coin coin = vault[one];
                    vault[one] = vault[other];
                    vault[other] = coin;
                }
            }
        }
    }
}
