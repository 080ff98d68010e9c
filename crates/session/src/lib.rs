//! One target and its clients: the tospace method table.
