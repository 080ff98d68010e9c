;; Keeps a vector of orders. Each line of input is one letter, and is answered with the orders' addresses.
;;   m  a minor collection    M  a major one    d  drop every third order, and a major collection
;;   g  keep enough lists that the heap must grow    s  drop those lists, and collect until it shrinks
;;   c  make garbage, some of it long-lived, until a minor collection turns into a major one

(import (chicken foreign) (chicken gc))

(define-record order id item)

;; Printing and reading are one call into C, so no collection can come between them.
(define report-and-read
  (foreign-lambda* int ((scheme-object orders) (bool first))
    "char line[80];"
    "if (first) puts(\"ready\");"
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
    (else (exit 0))))

(repeat 300 (lambda (i) (vector-set! orders i (make-order i (string-append "item " (number->string i))))))
(gc #t)
(let loop ((first #t))
  (obey (integer->char (report-and-read orders first)))
  (loop #f))
