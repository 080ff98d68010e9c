package shop;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/** A static cache that evicts nothing. */
final class Catalog {
    static final class Product extends Item {}

    static final Map<String, Product> CACHE = new ConcurrentHashMap<>();

    private Catalog() {}

    static void add() {
        Product product = new Product();
        CACHE.put("sku-" + product.id, product);
    }
}
