//! The target is never harmed, and is inspected as it is deployed.

mod captures;
mod clients;
mod confined;
mod deployed;
mod kills;
mod limits;
mod permissions;
mod resources;
mod terminal;
mod world;
