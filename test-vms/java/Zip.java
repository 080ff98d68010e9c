import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.zip.Deflater;

/** Uses native memory behind the JVM's back. It obeys one order a line, and answers each with one line. */
public final class Zip {
    private static final List<Deflater> OPEN = new ArrayList<>();
    private static final List<ByteBuffer> BUFFERS = new ArrayList<>();
    private static volatile Object sink;

    private Zip() {}

    private static Deflater open() {
        return new Deflater(); // the leak
    }

    private static void compress(int count, boolean close) {
        for (int i = 0; i < count; i++) {
            Deflater deflater = open();
            if (close) {
                deflater.end();
            } else {
                deflater.setInput(new byte[1000]);
                deflater.deflate(new byte[100]);
                OPEN.add(deflater);
            }
        }
    }

    private static void busy() {
        Thread thread = new Thread(() -> {
            while (true) {
                compress(1, true);
                for (int i = 0; i < 2000; i++) {
                    sink = new long[i % 50];
                }
            }
        });
        thread.setDaemon(true);
        thread.start();
    }

    /** Seconds for one allocation and free outside the heap. Reflection keeps javac from warning of the class. */
    private static double pairs(int count) throws Throwable {
        long start = System.nanoTime();
        for (int i = 0; i < count; i++) {
            Raw.FREE.invokeExact((long) Raw.ALLOCATE.invokeExact(16L + i % 100));
        }
        return (System.nanoTime() - start) * 1e-9 / count;
    }

    private static final class Raw {
        static final java.lang.invoke.MethodHandle ALLOCATE = method("allocateMemory");
        static final java.lang.invoke.MethodHandle FREE = method("freeMemory");

        private static java.lang.invoke.MethodHandle method(String name) {
            try {
                Class<?> unsafe = Class.forName("sun.misc.Unsafe");
                java.lang.reflect.Field instance = unsafe.getDeclaredField("theUnsafe");
                instance.setAccessible(true);
                return java.lang.invoke.MethodHandles.lookup().unreflect(unsafe.getMethod(name, long.class)).bindTo(instance.get(null));
            } catch (ReflectiveOperationException error) {
                throw new IllegalStateException(error);
            }
        }
    }

    private static Object obey(String order, int count) throws Throwable {
        switch (order) {
            case "leak":
                compress(count, false);
                break;
            case "warm":
                compress(count, true);
                break;
            case "busy":
                busy();
                break;
            case "direct":
                BUFFERS.add(ByteBuffer.allocateDirect(count));
                break;
            case "pairs":
                return pairs(count);
            case "classes":
                return ManagementFactory.getClassLoadingMXBean().getLoadedClassCount();
            default:
                throw new IOException(order);
        }
        return "done";
    }

    public static void main(String[] arguments) throws Throwable {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        compress(1, true);
        System.out.println("ready");
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String[] words = line.split(" ");
            System.out.println(obey(words[0], words.length > 1 ? Integer.parseInt(words[1]) : 0));
        }
    }
}
