//! Whole clusters on loopback. Schedulers and servers are real processes. Workers are processes
//! too where a test kills them, and otherwise threads that use the library.

mod access;
mod chaos;
mod checkpoints;
mod compression;
mod cuts;
mod device_faults;
mod devices;
mod failures;
mod fuzz;
mod hooks;
mod joining;
mod keys;
mod launch;
mod leaving;
mod limits;
mod modes;
mod monitoring;
mod namespaces;
mod optimizers;
mod pairs;
mod readers;
mod recovery;
mod reference;
mod replacement;
mod replicas;
mod rounds;
mod rows;
mod store;
mod support;
mod tables;
mod tls;
mod train;
mod transport;
mod waiting;
mod wire;
