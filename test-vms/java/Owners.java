import java.lang.ref.PhantomReference;
import java.lang.ref.SoftReference;
import java.lang.ref.WeakReference;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.locks.LockSupport;

/** For {@code Shop}'s {@code call}: objects that are kept alive in each of the ways that a JVM has. */
final class Owners {
    /** Its instances are told apart by the length of their cargo. */
    static final class Box {
        byte[] cargo;
        Object other;

        Box(int bytes, Object other) {
            this.cargo = new byte[bytes];
            this.other = other;
        }
    }

    static final class Secrets {
        String text = new StringBuilder("tnetnoc-gnirts-terces").reverse().toString();
        long[] array = {0x5ec2e7_a22a7L * 1001};
        long number = 0x5ec2e7_f1e1dL * 1001;
        Object boxed = 0x5ec2e7_b0c5edL * 11;
    }

    static final class Interpreted {}

    static final class Compiled {}

    static final class PerThread {}

    /** Loaded again by a loader of its own, which only an instance keeps alive. */
    public static final class Plugin {
        static long[] cache = new long[50_000];

        public Plugin() {}
    }

    static final class PluginLoader extends ClassLoader {
        Class<?> define(byte[] code) {
            return defineClass(null, code, 0, code.length);
        }
    }

    static Box alone;
    static Box sharing;
    static Box partner;
    static Box weakly;
    static Box softly;
    static Box strongly;
    static Object plugin;
    static Secrets secrets;
    static long staticSecret;
    static volatile Object sink;

    private static final ThreadLocal<Object> LOCAL = new ThreadLocal<>();

    private Owners() {}

    static String build(String unused) throws Exception {
        alone = new Box(1_000_000, new Box(2_000, null));
        Box shared = new Box(3_000, null);
        sharing = new Box(4_000, shared);
        partner = new Box(5_000, shared);
        Box referent = new Box(6_000, null);
        strongly = new Box(7_000, referent);
        weakly = new Box(8_000, new Object[] {new WeakReference<>(referent), new PhantomReference<>(referent, null)});
        softly = new Box(9_000, new SoftReference<>(new Box(100_000, null)));
        secrets = new Secrets();
        staticSecret = 0x5ec2e7_57a71cL * 11;
        plugin = new PluginLoader().define(Shop.classFile("Owners$Plugin")).getDeclaredConstructor().newInstance();
        CountDownLatch holding = new CountDownLatch(2);
        Shop.start(() -> keepInterpreted(holding)).setName("keeper");
        Shop.start(() -> {
            // With -Xbatch, enough calls that the last one runs compiled code.
            for (int i = 0; i < 1_000; i++) {
                keepCompiled(null);
            }
            keepCompiled(holding);
        }).setName("hot keeper");
        holding.await();
        return "ok";
    }

    private static void keepInterpreted(CountDownLatch holding) {
        Object kept = new Interpreted();
        LOCAL.set(new PerThread());
        park(holding);
        sink = kept;
    }

    private static void keepCompiled(CountDownLatch holding) {
        Object kept = new Compiled();
        park(holding);
        sink = kept;
        sink = null;
    }

    private static void park(CountDownLatch holding) {
        if (holding != null) {
            holding.countDown();
            while (true) {
                LockSupport.park();
            }
        }
    }
}
