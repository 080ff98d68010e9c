package shop;

/** The attribute {@code cart} of a session that nobody comes back to. */
final class Cart extends Item {}
