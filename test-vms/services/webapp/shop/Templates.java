package shop;

/** An instance left in a registry of the server keeps this class, its loader and a megabyte after undeployment. */
final class Templates {
    static final class Template extends Item {}

    static final Template[] COMPILED = new Template[256];

    static {
        java.util.Arrays.setAll(COMPILED, i -> new Template());
    }
}
