//! Whole clusters on loopback. Schedulers and servers are real processes. Workers are processes
//! too where a test kills them, and otherwise threads that use the library.

mod access;
mod failures;
mod joining;
mod keys;
mod launch;
mod rounds;
mod support;
mod train;
mod wire;
