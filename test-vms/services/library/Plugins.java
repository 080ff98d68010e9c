package library;

import java.util.List;
import java.util.Vector;

/** A registry on the server's own class path, which outlives every application, as {@code DriverManager} does. */
public final class Plugins {
    public static final List<Object> REGISTERED = new Vector<>();

    private Plugins() {}
}
