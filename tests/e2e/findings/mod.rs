//! From default settings to the fault, in the user's own code.

mod applications;
mod commands;
mod oom;
mod shop;
mod site;
