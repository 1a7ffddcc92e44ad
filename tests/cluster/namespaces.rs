//! Tests jobs whose hosts are network namespaces. These tests need root and iproute2.

use std::process::Command;

use gradmill::Config;

use crate::support::*;

/// The names of six namespaces: a host for the scheduler, for each of two servers and for each of
/// two workers, and the switch between them.
struct Network(Vec<String>);

const SWITCH: usize = 5;

fn ip(arguments: &str) {
    Process::spawn(Command::new("ip").args(arguments.split(' '))).success();
}

impl Network {
    fn new(label: &str) -> Self {
        let network = Self(
            (0..=SWITCH)
                .map(|host| format!("gradmill-{label}-{}-{host}", std::process::id()))
                .collect(),
        );
        for name in &network.0 {
            ip(&format!("netns add {name}"));
        }
        let switch = &network.0[SWITCH];
        ip(&format!("-n {switch} link add switch up type bridge"));
        for (host, name) in network.0[..SWITCH].iter().enumerate() {
            ip(&format!(
                "-n {switch} link add port{host} up master switch type veth peer net netns {name}"
            ));
            ip(&format!("-n {name} address add 10.0.0.{}/24 dev net", host + 1));
            for device in ["lo", "net"] {
                ip(&format!("-n {name} link set {device} up"));
            }
        }
        network
    }

    fn run(&self, host: usize, arguments: &[&str], config: &Config) -> Process {
        let prefix = ["netns", "exec", &self.0[host], env!("CARGO_BIN_EXE_gradmill")];
        Process::start("ip", &[&prefix, arguments].concat(), config)
    }

    /// Directs what `host` sends to `others` to a MAC address that does not exist, so that neither
    /// end gets an error.
    fn separate(&self, host: usize, others: &[usize]) {
        for other in others {
            ip(&format!(
                "-n {} neighbour replace 10.0.0.{} lladdr 02:00:00:00:00:99 dev net",
                self.0[host],
                other + 1
            ));
        }
    }

    /// Limits what `host` sends to `rate`, such as `10mbit`.
    fn limit_rate(&self, host: usize, rate: &str) {
        let shaper = format!("tbf rate {rate} burst 64kb latency 100ms");
        ip(&format!("netns exec {} tc qdisc replace dev net root {shaper}", self.0[host]));
    }

    fn heal(&self, host: usize) {
        ip(&format!("-n {} neighbour flush dev net nud all", self.0[host]));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for name in &self.0 {
            drop(Command::new("ip").args(["netns", "delete", name]).status());
        }
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn partitions_of_every_role_change_no_bit() {
    const EPOCHS: u32 = 200;
    let train = ["train", &format!("--epochs={EPOCHS}"), "--json"];
    let network = Network::new("partitions");
    let config = Config::from_vars([
        ("DMLC_PS_ROOT_URI", "10.0.0.1"),
        ("DMLC_PS_ROOT_PORT", "9091"),
        ("DMLC_NUM_WORKER", "2"),
        ("DMLC_NUM_SERVER", "2"),
        ("GRADMILL_TOKEN", "secret"),
        ("GRADMILL_TRANSPORT", "grpc"),
        ("GRADMILL_REPLICAS", "2"),
        ("GRADMILL_ON_WORKER_LOSS", "wait"),
        ("PS_HEARTBEAT_TIMEOUT", "2"),
    ]);
    let start = |host: usize| {
        let (role, rank) =
            [("scheduler", 0), ("server", 0), ("server", 1), ("worker", 0), ("worker", 1)][host];
        let config = config
            .clone()
            .with("DMLC_ROLE", role)
            .with("DMLC_SERVER_ID", rank)
            .with("DMLC_WORKER_ID", rank);
        network.run(host, &train, &config)
    };
    // A slow link makes the training outlast the partitions, however fast the machine is.
    network.limit_rate(3, "10mbit");
    let mut nodes = [0, 1, 2, 3, 4].map(start);
    let count = |process: &Process, text| process.stderr().matches(text).count();

    // These partitions cut off, in turn: a server from all nodes; a primary from all but its
    // workers; the two servers from each other; and a worker from the scheduler and the servers.
    for (host, others) in [(1, &[0, 2, 3, 4][..]), (2, &[0, 1]), (1, &[2]), (4, &[0, 1, 2])] {
        nodes[3].await_more_epochs();
        let losses = count(&nodes[0], "was lost");
        let repairs = count(&nodes[0], "two copies again");
        network.separate(host, others);
        let log = eventually("a loss", || {
            Some(nodes[0].stderr()).filter(|log| log.matches("was lost").count() > losses)
        });
        let last_loss = log.rsplit_once(" was lost").unwrap().0;
        let lost = 1 + ["server 0", "server 1", "worker 0", "worker 1"]
            .iter()
            .position(|node| last_loss.ends_with(node))
            .unwrap();
        assert!(lost == host || others == [lost], "{log}");
        if lost < 3 {
            nodes[3].await_more_epochs();
        }
        network.heal(host);
        assert_mentions(nodes[lost].failure(), &["the job goes on without this node"]);
        nodes[lost] = start(lost);
        eventually("the repair", || {
            (lost > 2 || count(&nodes[0], "two copies again") > repairs).then_some(())
        });
    }

    // Then the scheduler is cut off from all nodes, for longer than it would take to give them up.
    nodes[3].await_more_epochs();
    let losses = count(&nodes[0], "was lost");
    network.separate(0, &[1, 2, 3, 4]);
    nodes[3].await_log("cannot be reached");
    nodes[3].await_more_epochs();
    network.heal(0);
    network.limit_rate(3, "10gbit");

    nodes[3].await_last_epoch(EPOCHS);
    let report = nodes[3].json();
    for node in &mut nodes {
        node.success();
    }
    assert_eq!(count(&nodes[0], "was lost"), losses);
    let mut calm = gradmill(&train, &Config::default());
    calm.await_last_epoch(EPOCHS);
    assert_eq!(report["weights_sha256"], calm.json()["weights_sha256"]);
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_server_with_two_interfaces_advertises_the_one_that_reaches_the_scheduler() {
    let network = Network::new("interfaces");
    // The extra interface comes first by name and by address, has the default route, and leads
    // nowhere.
    for command in [
        "link add dead up type veth peer end",
        "address add 9.0.0.2/24 dev dead",
        "route add default dev dead",
    ] {
        ip(&format!("-n {} {command}", network.0[1]));
    }
    let config = Config::default()
        .for_one_host(9091, 1, 1)
        .with("DMLC_PS_ROOT_URI", "10.0.0.1")
        .with("GRADMILL_TOKEN", "secret");
    let mut nodes =
        vec![network.run(0, &["scheduler"], &config), network.run(1, &["server"], &config)];
    eventually("the server's address", || {
        let mut status = network.run(0, &["status"], &config);
        (status.wait().success() && status.stdout().contains("10.0.0.2:")).then_some(())
    });
    nodes.push(network.run(3, &["train", "--epochs=1"], &config));
    for node in &mut nodes {
        node.success();
    }
}

/// Debian and Ubuntu give a host's own name the address 127.0.1.1.
#[test]
#[ignore = "needs root and iproute2"]
fn a_name_that_is_loopback_only_on_its_own_host_reaches_its_nodes() {
    let (network, folder) = (Network::new("names"), tempfile::tempdir().unwrap());
    let config = Config::from_vars([
        ("DMLC_PS_ROOT_URI", "first"),
        ("DMLC_PS_ROOT_PORT", "9091"),
        ("DMLC_NUM_WORKER", "2"),
        ("DMLC_NUM_SERVER", "2"),
        ("GRADMILL_TOKEN", "secret"),
        ("GRADMILL_TRANSPORT", "grpc"),
    ]);
    for (host, address) in ["127.0.1.1", "10.0.0.1"].into_iter().enumerate() {
        std::fs::write(folder.path().join(host.to_string()), format!("{address} first\n")).unwrap();
    }
    let start = |(host, role): (usize, &str)| {
        // `ip netns exec` gives its command mounts of its own.
        let script = r#"mount --bind "$0" /etc/hosts && exec "$1" train --epochs=1"#;
        let hosts = folder.path().join(host.to_string());
        let shell = ["sh", "-c", script, hosts.to_str().unwrap(), env!("CARGO_BIN_EXE_gradmill")];
        let arguments = [&["netns", "exec", &network.0[host]][..], &shell].concat();
        Process::start("ip", &arguments, &config.clone().with("DMLC_ROLE", role))
    };
    let nodes = [(0, "scheduler"), (0, "server"), (0, "worker"), (1, "server"), (1, "worker")];
    for mut node in nodes.map(start) {
        node.success();
    }
}
