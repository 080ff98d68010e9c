import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.zip.Deflater;

/** Leaks native memory in three ways, deep in a stack, for each line of its input. */
public final class OffHeap {
    private static final List<Object> KEPT = new ArrayList<>();

    private OffHeap() {}

    /** Reflection keeps javac from warning of the class. */
    private static void index() throws ReflectiveOperationException {
        Class<?> unsafe = Class.forName("sun.misc.Unsafe");
        java.lang.reflect.Field instance = unsafe.getDeclaredField("theUnsafe");
        instance.setAccessible(true);
        unsafe.getMethod("allocateMemory", long.class).invoke(instance.get(null), 30_000_000L);
    }

    private static void receive() {
        KEPT.add(ByteBuffer.allocateDirect(20_000_000));
    }

    private static void compress() {
        for (int i = 0; i < 40; i++) {
            KEPT.add(new Deflater());
        }
    }

    private static void handle(int depth) throws ReflectiveOperationException {
        if (depth > 0) {
            handle(depth - 1);
        } else {
            index();
            receive();
            compress();
        }
    }

    public static void main(String[] arguments) throws Exception {
        System.out.println("ready");
        while (System.in.read() >= 0) {
            handle(100);
            System.out.println("done");
        }
    }
}
