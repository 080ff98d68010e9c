import java.io.IOException;
import java.io.RandomAccessFile;
import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.lang.reflect.Field;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** Real addresses of objects, as the JVM itself stores them in references. */
final class Addresses {
    private static final long MAGIC = 0x7051_ACE0_0DD5_EED5L;
    private static final Object UNSAFE = unsafe();
    private static final MethodHandle GET_INT = method("getInt", int.class, Object.class, long.class);
    private static final MethodHandle GET_LONG = method("getLong", long.class, Object.class, long.class);
    private static final long FIRST_REFERENCE = constant("ARRAY_OBJECT_BASE_OFFSET");
    private static final long WIDTH = constant("ARRAY_OBJECT_INDEX_SCALE");
    private static long base;
    private static int shift;
    /** True under ZGC. */
    private static boolean coloured;
    private static volatile Object loaded;

    private Addresses() {}

    /** Learns how references are compressed, by finding a known array through the process's own memory file. */
    static void calibrate() throws IOException {
        Object[] probe = {new long[] {MAGIC}};
        List<Long> bases = new ArrayList<>(Arrays.asList(0L));
        if (System.getProperty("java.vm.compressedOopsMode", "").startsWith("Non-zero")) {
            for (String mapping : Files.readAllLines(Paths.get("/proc/self/maps"))) {
                long start = Long.parseUnsignedLong(mapping.substring(0, mapping.indexOf('-')), 16);
                // A guard, whose size is a power of two, lies between the base and the heap.
                for (long guard = 4096; guard <= 1 << 30 && start > guard; guard *= 2) {
                    bases.add(start - guard);
                }
            }
        }
        long firstLong = constant("ARRAY_LONG_BASE_OFFSET");
        try (RandomAccessFile memory = new RandomAccessFile("/proc/self/mem", "r")) {
            for (long candidate : bases) {
                base = candidate;
                for (shift = 0; shift <= 8; shift++) {
                    if (holdsMagic(memory, of(probe, 0) + firstLong)) {
                        return;
                    }
                }
            }
            coloured = true;
            if (holdsMagic(memory, of(probe, 0) + firstLong)) {
                return;
            }
        }
        throw new IllegalStateException("cannot tell how references are compressed");
    }

    /** The address of an array's element, or 0 for null. After its first calls it allocates nothing. */
    static long of(Object[] holder, int index) {
        long offset = FIRST_REFERENCE + WIDTH * index;
        // A concurrent collector brings an element up to date when it is loaded.
        loaded = holder[index];
        loaded = null;
        try {
            if (WIDTH == 8) {
                long word = (long) GET_LONG.invokeExact((Object) holder, offset);
                if (!coloured) {
                    return word;
                }
                return word >>> 16 == 0 ? 0 : word >>> Long.numberOfTrailingZeros(word & 0xf000) + 1;
            }
            long narrow = Integer.toUnsignedLong((int) GET_INT.invokeExact((Object) holder, offset));
            return narrow == 0 ? 0 : base + (narrow << shift);
        } catch (Throwable error) {
            throw new IllegalStateException(error);
        }
    }

    private static boolean holdsMagic(RandomAccessFile memory, long address) {
        try {
            memory.seek(address);
            return Long.reverseBytes(memory.readLong()) == MAGIC;
        } catch (IOException unmapped) {
            return false;
        }
    }

    private static Object unsafe() {
        try {
            Field field = Class.forName("sun.misc.Unsafe").getDeclaredField("theUnsafe");
            field.setAccessible(true);
            return field.get(null);
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException(error);
        }
    }

    private static MethodHandle method(String name, Class<?> result, Class<?>... parameters) {
        try {
            return MethodHandles.lookup().bind(UNSAFE, name, MethodType.methodType(result, parameters));
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException(error);
        }
    }

    private static long constant(String name) {
        try {
            return UNSAFE.getClass().getField(name).getLong(null);
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException(error);
        }
    }
}
