import java.lang.instrument.ClassFileTransformer;
import java.lang.instrument.Instrumentation;
import java.lang.instrument.UnmodifiableClassException;
import java.security.ProtectionDomain;
import java.util.HashMap;

/** A Java agent that retransforms some of the JDK's classes and itself, as monitoring agents do. It changes no code. */
public final class Retransformer implements ClassFileTransformer {
    private Retransformer() {}

    public static void premain(String options, Instrumentation instrumentation) throws UnmodifiableClassException {
        instrumentation.addTransformer(new Retransformer(), true);
        for (int i = 0; i < 2; i++) {
            instrumentation.retransformClasses(Retransformer.class, Thread.class, String.class, HashMap.class);
        }
    }

    @Override
    public byte[] transform(ClassLoader loader, String name, Class<?> old, ProtectionDomain domain, byte[] code) {
        return old == null ? null : code;
    }
}
