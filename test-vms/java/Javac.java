import com.sun.source.util.JavacTask;
import java.io.IOException;
import java.nio.file.FileSystem;
import java.nio.file.FileSystems;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.stream.Stream;
import javax.tools.JavaCompiler;
import javax.tools.StandardJavaFileManager;
import javax.tools.ToolProvider;

/** The heap of a real program: the JDK's compiler, just before it writes the classes of {@code java.util}. */
final class Javac {
    private Javac() {}

    /** It needs a JDK that comes with its sources. */
    static Object analysis() throws IOException {
        Path folder = Files.createTempDirectory("sources");
        try {
            JavaCompiler compiler = ToolProvider.getSystemJavaCompiler();
            StandardJavaFileManager files = compiler.getStandardFileManager(null, null, null);
            List<String> options = List.of("-proc:none", "--patch-module", "java.base=" + folder);
            JavacTask task = (JavacTask) compiler.getTask(
                    null, files, complaint -> {}, options, null, files.getJavaFileObjectsFromPaths(unpack(folder)));
            return List.of(task, task.parse(), task.analyze());
        } finally {
            try (Stream<Path> tree = Files.walk(folder)) {
                tree.sorted(Comparator.reverseOrder()).forEach(path -> path.toFile().delete());
            }
        }
    }

    private static List<Path> unpack(Path folder) throws IOException {
        List<Path> sources = new ArrayList<>();
        try (FileSystem archive = FileSystems.newFileSystem(Path.of(System.getProperty("java.home"), "lib", "src.zip"));
                Stream<Path> tree = Files.walk(archive.getPath("java.base/java/util"))) {
            for (Path source : tree.filter(Files::isRegularFile).toList()) {
                Path copy = folder.resolve(source.subpath(1, source.getNameCount()).toString());
                Files.createDirectories(copy.getParent());
                sources.add(Files.copy(source, copy));
            }
        }
        return sources;
    }
}
