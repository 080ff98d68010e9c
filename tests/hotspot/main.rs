//! End-to-end tests: hotspot.
