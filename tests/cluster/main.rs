//! Tests whole clusters on loopback. Schedulers and servers are real processes. Workers are threads
//! that use the library, or processes where a test kills them.
//!
//! A typical test is `Job::new(workers, servers).start().run(|kv| ...)`. See [`support`] for the
//! other helpers.

mod access;
mod allreduce;
mod buckets;
mod chaos;
mod checkpoint_runs;
mod checkpoints;
mod compression;
mod cuts;
mod deltas;
mod device_faults;
mod devices;
mod draining;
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
mod overflow;
mod pairs;
mod readers;
mod recovery;
mod reference;
mod replacement;
mod replicas;
mod rounds;
mod rows;
mod steps;
mod store;
mod support;
mod tables;
mod tls;
mod train;
mod transport;
mod versions;
mod waiting;
mod wire;
