//! Starts the nodes of a job one by one, without the launcher.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread::JoinHandle;

use gradmill::{Config, KVStore, NodeId};
use tokio::net::TcpSocket;

use super::{Process, Proxy, eventually, gradmill};

/// A reserved loopback port. It is bound but not listening, so only a node that asks for this
/// number can take it.
pub struct Port {
    pub number: u16,
    _reservation: TcpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        Self { number: socket.local_addr().unwrap().port(), _reservation: socket }
    }
}

/// A thread whose `join` has a deadline, and passes the thread's panic on to the test.
pub struct Running<T>(JoinHandle<T>);

impl<T: Send + 'static> Running<T> {
    pub fn start(body: impl FnOnce() -> T + Send + 'static) -> Self {
        Self(std::thread::spawn(body))
    }

    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    #[track_caller]
    pub fn join(self) -> T {
        eventually("a thread to end", || self.is_finished().then_some(()));
        self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// A cluster on loopback. Dropping it kills its nodes.
pub struct Job {
    pub config: Config,
    /// The scheduler's port.
    pub port: Port,
    /// The scheduler, then the servers by rank.
    pub nodes: Vec<Process>,
    workers: u32,
    servers: u32,
}

impl Job {
    /// Configures a job without starting any process.
    pub fn new(workers: u32, servers: u32) -> Self {
        let port = Port::reserve();
        let config =
            Config::from_vars([("DMLC_NUM_WORKER", workers), ("DMLC_NUM_SERVER", servers)])
                .with("DMLC_PS_ROOT_URI", "127.0.0.1")
                .with("DMLC_PS_ROOT_PORT", port.number)
                .with("GRADMILL_TIMEOUT", 100);
        Self { config, port, nodes: Vec::new(), workers, servers }
    }

    /// Sets an environment variable for the nodes that are started from now on.
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.config = self.config.with(name, value);
        self
    }

    /// Routes all traffic for the job's only server through `proxy`.
    pub fn through(self, proxy: &Proxy) -> Self {
        self.with("PORT", proxy.target)
            .with("DMLC_NODE_HOST", format!("127.0.0.1:{}", proxy.port))
            .with("GRADMILL_TRANSPORT", "grpc")
    }

    /// Starts the scheduler and the servers.
    pub fn start(mut self) -> Self {
        self.nodes.push(gradmill(&["scheduler"], &self.config));
        let servers = Vec::from_iter((0..self.servers).map(|rank| self.server(rank)));
        self.nodes.extend(servers);
        self
    }

    fn server(&self, rank: u32) -> Process {
        gradmill(&["server"], &self.config.clone().with("DMLC_SERVER_ID", rank))
    }

    /// Starts one more server, and waits until it serves shards and none is moving.
    pub fn add_server(&mut self) {
        let server = gradmill(&["server"], &self.config);
        self.await_status(|status| {
            let members = status["members"].as_array().unwrap();
            members.iter().any(|member| server.is(member) && member["shards"] != 0)
                && status["moves"].as_array().unwrap().is_empty()
        });
        self.nodes.push(server);
    }

    /// Kills the scheduler or a server, and starts another in its place.
    pub fn restart(&mut self, node: NodeId) {
        let index = if node == NodeId::SCHEDULER { 0 } else { 1 + node.rank as usize };
        self.nodes[index].kill();
        let fresh = if index == 0 {
            gradmill(&["scheduler"], &self.config)
        } else {
            self.server(node.rank)
        };
        self.nodes[index] = fresh;
    }

    /// Waits until all running servers are members of the job, and every shard has all its
    /// replicas.
    pub fn await_repair(&self) {
        self.await_status(|status| {
            let members = status["members"].as_array().unwrap();
            let is_member = |server: &Process| members.iter().any(|member| server.is(member));
            status["phase"] == "running"
                && status["replicas_missing"] == 0
                && self.nodes[1..].iter().all(is_member)
        });
    }

    pub fn worker_config(&self, rank: u32) -> Config {
        self.config.clone().with("DMLC_WORKER_ID", rank)
    }

    /// Runs `body` in a thread as one worker. The caller must close or abort the store.
    pub fn worker<T: Send + 'static>(
        &self,
        rank: u32,
        body: impl FnOnce(KVStore) -> T + Send + 'static,
    ) -> Running<T> {
        let config = self.worker_config(rank);
        Running::start(move || body(KVStore::create_with("dist_sync", &config).unwrap()))
    }

    /// Runs `body` as every worker, checks that the whole job ends cleanly, and returns the results
    /// by rank.
    pub fn run<T: Send + 'static>(
        &mut self,
        body: impl Fn(&KVStore) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        let body = Arc::new(body);
        let start = |rank| {
            let body = body.clone();
            self.worker(rank, move |kv| {
                let result = body(&kv);
                kv.close().unwrap();
                result
            })
        };
        let workers: Vec<_> = (0..self.workers).map(start).collect();
        let results = workers.into_iter().map(Running::join).collect();
        self.expect_success();
        results
    }

    /// Waits until every node has exited with code 0.
    pub fn expect_success(&mut self) {
        for node in &mut self.nodes {
            node.success();
        }
    }

    /// Polls `gradmill status --json` until its output satisfies `wanted`, and returns that output.
    pub fn await_status(&self, wanted: impl Fn(&serde_json::Value) -> bool) -> serde_json::Value {
        eventually("the status", || {
            let mut status = gradmill(&["status", "--json"], &self.config);
            status.wait().success().then(|| status.json()).filter(&wanted)
        })
    }
}
