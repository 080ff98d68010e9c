//! End-to-end tests: ocaml.
