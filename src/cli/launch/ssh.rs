//! Runs a node on another host.
//!
//! The node's command, variables and working folder go to a remote `sh` as a script on standard
//! input. That way no login shell interprets them, and the token appears on no command line.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::net::{IpAddr, ToSocketAddrs};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gradmill_net::address_towards;
use tempfile::NamedTempFile;

use crate::cli::Outcome;

/// Starts the name of the temporary file that shows whether a host shares the working folder.
const MARKER_PREFIX: &str = ".gradmill-sync-";

/// One entry of the host file.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Host {
    /// The destination as `ssh` takes it, with or without a user.
    name: String,
    port: Option<u16>,
}

/// The hosts on which a job's servers and workers run.
pub(in crate::cli) struct Remote {
    /// The hosts, of which there is at least one.
    hosts: Vec<Host>,
    /// The working folder on each host.
    folder: PathBuf,
}

impl Remote {
    /// Reads the host file. With `copy_to`, also copies the working folder to that path on each
    /// host. Otherwise every host must already have the working folder, at the same path as here.
    pub(super) fn prepare(hostfile: &Path, copy_to: Option<&Path>) -> Outcome<Self> {
        let hosts = std::fs::read_to_string(hostfile)
            .map_err(|error| error.to_string())
            .and_then(|text| read_hosts(&text));
        let hosts = hosts.map_err(|problem| format!("{}: {problem}", hostfile.display()))?;
        let folder = copy_to.map_or_else(std::env::current_dir, |folder| Ok(folder.into()))?;
        if copy_to.is_some() {
            // A host that finds this file in the destination shares the working folder with us. If
            // the file cannot be made, the folder is read-only, and so safe from being overwritten.
            let marker = NamedTempFile::with_prefix_in(MARKER_PREFIX, ".").ok();
            let marker_name = marker.as_ref().and_then(|file| file.path().file_name());
            for host in &hosts {
                host.copy_working_folder(&folder, marker_name.unwrap_or(MARKER_PREFIX.as_ref()))?;
            }
        }
        Ok(Self { hosts, folder })
    }

    pub(super) fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// Returns the host at `index`, which wraps around at the end of the list.
    pub(super) fn host(&self, index: usize) -> &Host {
        &self.hosts[index % self.hosts.len()]
    }

    /// Returns an `ssh` command that runs `local` on the host at `index`, and the script to write
    /// to that command's standard input.
    pub(super) fn wrap(&self, index: usize, local: &Command) -> (Command, Vec<u8>) {
        let mut script = [b"{\ncd ", &quote(self.folder.as_os_str())[..], b" || exit\n"].concat();
        for (name, value) in local.get_envs() {
            let words = match value {
                Some(value) => [&b"export "[..], &quote(name), b"=", &quote(value)].concat(),
                None => [&b"unset "[..], &quote(name)].concat(),
            };
            script.extend(words.into_iter().chain(*b"\n"));
        }
        // The node gets its own process group, so that its descendants can be killed with it.
        script.extend(b"setsid ");
        for word in std::iter::once(local.get_program()).chain(local.get_args()) {
            script.extend(quote(word).into_iter().chain(*b" "));
        }
        // Standard input ends only when the connection does. A watcher then kills the node.
        script.extend(b"</dev/null &\nnode=$!\nexec 3<&0\n(cat <&3; kill -TERM -$node; sleep 3; kill -KILL -$node) >/dev/null 2>&1 &\n");
        script.extend(b"watcher=$!\nwait $node\ncode=$?\nkill $watcher\nexit $code\n}\n");
        let mut command = self.host(index).ssh();
        command.arg("sh");
        (command, script)
    }
}

impl Host {
    /// Returns the host's name, without the user.
    pub(super) fn name(&self) -> &str {
        self.name.rsplit('@').next().unwrap_or_default()
    }

    /// Returns the launcher's own address on the route to this host.
    pub(super) fn local_address(&self) -> Outcome<IpAddr> {
        let addresses = Vec::from_iter((self.name(), 22).to_socket_addrs()?);
        Ok(address_towards(&addresses)?)
    }

    fn ssh(&self) -> Command {
        let mut command = Command::new("ssh");
        command.args(["-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=15"]);
        command.args(self.port.map(|port| format!("-p{port}"))).args(["--", &self.name]);
        command
    }

    /// Copies the working folder to `folder` on this host, unless the file `marker` shows that they
    /// are one folder on a shared file system. Unpacking there would overwrite the files being read.
    fn copy_working_folder(&self, folder: &Path, marker: &OsStr) -> Outcome<()> {
        // The path and the marker's name go ahead of the archive, each on a line of its own.
        if folder.as_os_str().as_bytes().contains(&b'\n') {
            return Err("--sync-dst-dir must not hold a line break".into());
        }
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(
            &[folder.as_os_str().as_bytes(), b"\n", marker.as_bytes(), b"\n"].concat(),
        )?;
        let unpack = r#"sh -c 'IFS= read -r to && read -r marker && mkdir -p -- "$to" && cd -- "$to" && if [ -e "$marker" ]; then cat >/dev/null; else tar -xf -; fi'"#;
        let mut packing = Command::new("tar")
            .args(["-cf", "-", &format!("--exclude=./{MARKER_PREFIX}*"), "."])
            .stdout(writer)
            .spawn()?;
        let unpacked = self.ssh().arg(unpack).stdin(reader).status()?;
        if packing.wait()?.success() && unpacked.success() {
            Ok(())
        } else {
            Err(format!("cannot copy the working folder to {} on {}", folder.display(), self.name)
                .into())
        }
    }
}

/// Parses a host file, which has one `[USER@]HOST[:PORT]` on each line. The rest of a line, such as
/// MPI's `slots=4`, is ignored.
fn read_hosts(text: &str) -> Result<Vec<Host>, String> {
    let lines =
        (1..).zip(text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')));
    let mut hosts = Vec::new();
    for (number, line) in lines {
        let Some(word) = line.split('#').next().and_then(|rest| rest.split_whitespace().next())
        else {
            continue;
        };
        // An IPv6 address has colons of its own, and brackets if a port follows.
        let (name, port) = match word.rsplit_once(':') {
            Some((name, port)) if !name.contains(':') || name.ends_with(']') => {
                (name, Some(port.parse()))
            }
            _ => (word, None),
        };
        let name = name.replace(['[', ']'], "");
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-@:%".contains(c));
        match port.transpose() {
            Ok(port) if is_plain && !name.is_empty() && !name.starts_with('-') => {
                hosts.push(Host { name, port })
            }
            _ => return Err(format!("line {number}: expected [USER@]HOST[:PORT], got {word:?}")),
        }
    }
    if hosts.is_empty() { Err("it names no host".into()) } else { Ok(hosts) }
}

/// Quotes `text` as one word for `sh`.
fn quote(text: &OsStr) -> Vec<u8> {
    let pieces = Vec::from_iter(text.as_bytes().split(|&byte| byte == b'\''));
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}

/// Parses `NAME=VALUE`, MXNet's `NAME:VALUE`, or a bare `NAME`, which takes its value from the
/// launcher's environment.
pub(super) fn parse_variable(text: &str) -> Result<(String, OsString), String> {
    let (name, value) = match text.split_once(['=', ':']) {
        Some((name, value)) => (name, Some(value.into())),
        None => (text, std::env::var_os(text)),
    };
    let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && name.starts_with(|c: char| !c.is_ascii_digit());
    match value {
        _ if !is_name => Err("expected NAME or NAME=VALUE".into()),
        Some(value) => Ok((name.into(), value)),
        None => Err(format!("{name} is not set here")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_file_is_read_as_people_write_it() {
        let hosts =
            read_hosts("\u{feff}# rack 1\r\n a slots=4\r\n\r\nme@b:2222 # slow\r::1\n[::1]:22")
                .unwrap();
        let expected = [("a", None), ("me@b", Some(2222)), ("::1", None), ("::1", Some(22))];
        assert_eq!(hosts, expected.map(|(name, port)| Host { name: name.into(), port }));
        for bad in ["", "# none", "a:port", "a\n-oOption", "a;b"] {
            assert!(read_hosts(bad).is_err(), "{bad}");
        }
    }
}
