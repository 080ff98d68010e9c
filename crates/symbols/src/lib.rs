//! ELF symbols, DWARF and unwinding for a tospace target.
