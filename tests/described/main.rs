//! End-to-end tests: described.
