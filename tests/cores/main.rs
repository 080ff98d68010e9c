//! End-to-end tests: cores.
