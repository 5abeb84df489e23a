//! Writes that fail, are cancelled or arrive late, on real servers of both kinds.

mod cancelled;
mod closing;
mod failed_sets;
mod late;
mod repeats;
mod rig;
mod tables;
