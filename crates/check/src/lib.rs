//! Runs a program under the heap verifier.
