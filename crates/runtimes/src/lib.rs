//! What tospace knows of HotSpot, OCaml and described VMs.
