;; Keeps a vector of orders. Each line of input is one letter, and is answered with the orders' addresses.
;;   m  a minor collection    M  a major one    d  drop every third order, and a major collection
;;   g  keep enough lists that the heap must grow    s  drop those lists, and collect until it shrinks
;;   c  make garbage, some of it long-lived, until a minor collection turns into a major one
;;   y  replace the last ten orders with young ones    k  have a GC root alone hold the order that was the second
;;   i  give order 4 a new item    b  give it a young one, with no barrier    w  work, until a line comes
;;   r  put a young order into a GC root with no barrier, so that a minor collection forgets it
;;   v  make a vector for which the program itself must resize the heap

(import (chicken foreign) (chicken gc))

(foreign-declare "#include <poll.h>")

(define-record order id item)

;; Printing and reading are one call into C, so no collection can come between them.
(define report-and-read
  (foreign-lambda* int ((scheme-object orders) (bool first))
    "char line[80];"
    "if (first) setvbuf(stdin, NULL, _IONBF, 0), puts(\"ready\");"
    "for (C_uword i = 0; i < C_header_size(orders); i++) {"
    "  C_word order = C_block_item(orders, i);"
    "  printf(\"%s0x%lx\", i ? \" \" : \"\", C_immediatep(order) ? 0 : (long)order);"
    "}"
    "puts(\"\");"
    "fflush(stdout);"
    "C_return(fgets(line, sizeof line, stdin) ? line[0] : 'q');"))

(define heap-limit (foreign-lambda* size_t () "C_return((size_t)C_fromspace_limit);"))

(define orders (make-vector 300 #f))
(define ballast '())

(define line-waiting? (foreign-lambda* bool () "C_return(poll(&(struct pollfd){.events = POLLIN}, 1, 0) > 0);"))
(define keep (foreign-lambda* void ((scheme-object order)) "CHICKEN_gc_root_set(CHICKEN_new_gc_root(), order);"))
(define keep-unbarred (foreign-lambda* void ((scheme-object order)) "CHICKEN_gc_root_ref(CHICKEN_new_gc_root()) = order;"))
(define set-item-unbarred! (foreign-lambda* void ((scheme-object order) (scheme-object item)) "C_block_item(order, 2) = item;"))

(define (stock i) (vector-set! orders i (make-order i (string-append "item " (number->string i)))))

(define (repeat times body)
  (do ((i 0 (+ i 1))) ((= i times)) (body i)))

(define (obey letter)
  (case letter
    ((#\m) (gc #f))
    ((#\M) (gc #t))
    ((#\d) (repeat 100 (lambda (i) (vector-set! orders (* 3 i) #f))) (gc #t))
    ((#\g) (repeat 500000 (lambda (i) (set! ballast (cons i ballast)))))
    ((#\s) (assert (pair? ballast)) (set! ballast '()) (repeat 30 (lambda (i) (gc #t))))
    ((#\c) (let ((ring (make-vector 5000 #f)) (limit (heap-limit)))
             (do () ((not (= limit (heap-limit))))
               (repeat 5000 (lambda (i) (vector-set! ring i (list i i i)))))))
    ((#\y) (gc #f) (repeat 10 (lambda (i) (stock (+ 290 i)))))
    ((#\v) (set! ballast (make-vector 8000000 #f)))
    ((#\k) (keep (vector-ref orders 1)) (vector-set! orders 1 #f) (gc #t))
    ((#\i) (order-item-set! (vector-ref orders 4) 7))
    ((#\b) (gc #f) (set-item-unbarred! (vector-ref orders 4) (list (vector-ref orders 5))))
    ((#\r) (gc #f) (keep-unbarred (make-order -1 (vector-ref orders 5))) (gc #f))
    ((#\w) (let ((ring (make-vector 200 #f)))
             (do ((round 0 (+ round 1))) ((line-waiting?))
               (repeat 200 (lambda (i) (vector-set! ring i (list round (make-vector 3 i) (number->string round))))))))
    (else (exit 0))))

(repeat 300 stock)
(gc #t)
(let loop ((first #t))
  (obey (integer->char (report-and-read orders first)))
  (loop #f))
