//! End-to-end tests: analysis.
