//! A node's settings as unchecked text, from environment variables, flags or a map.
//! [`Config::for_role`] checks and parses them.

mod flags;
mod launchers;

use std::collections::BTreeMap;
use std::fmt;

use gradmill_common::node::Role;
use gradmill_common::{Error, Result};

pub use self::flags::{Setting, var};

/// The settings of a node, as text under the names of their variables, such as `DMLC_ROLE`.
///
/// They are checked when a node starts. A blank value counts as unset.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Config {
    values: BTreeMap<&'static str, String>,
    /// The first name given to `with` that is not a setting, kept to be reported at the start.
    unknown: Option<String>,
    /// `SLURM_PROCID`, if it is the only rank that a launcher has given. It is only a preference.
    slurm_task: Option<u32>,
}

impl Config {
    /// Reads the settings from this process's environment. If no rank is set there, it is taken
    /// from the variables of torchrun, MPI, Slurm or Kubernetes.
    pub fn from_env() -> Self {
        let lookup = |name| Some((name, std::env::var_os(name)?.to_string_lossy().into_owned()));
        Self::from_vars(var::ALL.iter().filter_map(|setting| lookup(setting.name)))
            .with_launcher_ranks(|name| std::env::var(name).ok())
    }

    /// Reads the settings from a map, ignoring names that are not settings. The environment is not
    /// consulted.
    pub fn from_vars(vars: impl IntoIterator<Item = (impl AsRef<str>, impl ToString)>) -> Self {
        let set = |config: Self, (name, value)| config.with(name, value);
        Self { unknown: None, ..vars.into_iter().fold(Self::default(), set) }
    }

    /// Sets one variable, or unsets it if `value` is blank. If `name` is not a setting, a node
    /// refuses to start.
    #[must_use]
    pub fn with(mut self, name: impl AsRef<str>, value: impl ToString) -> Self {
        if let Some(setting) = var::ALL.iter().find(|setting| setting.name == name.as_ref()) {
            match value.to_string().trim() {
                "" => self.values.remove(setting.name),
                value => self.values.insert(setting.name, value.into()),
            };
        } else {
            self.unknown.get_or_insert_with(|| name.as_ref().into());
        }
        self
    }

    /// Returns the role that `DMLC_ROLE` gives this process. As in MXNet, unset means worker.
    pub fn role(&self) -> Result<Role> {
        Ok(self.parse(var::ROLE, str::parse)?.unwrap_or(Role::Worker))
    }

    /// Returns the variables that are set, for passing on to another process.
    pub fn vars(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.values.iter().map(|(name, value)| (*name, value.as_str()))
    }

    /// Returns a copy of these settings for a new job on loopback, without the settings that apply
    /// to just one node, such as its role and rank.
    #[doc(hidden)]
    pub fn for_one_host(&self, port: impl ToString, workers: u32, servers: u32) -> Self {
        let per_node =
            [var::ROLE, var::WORKER_ID, var::SERVER_ID, var::NODE_HOST, var::INTERFACE, var::PORT];
        per_node
            .into_iter()
            .fold(self.clone(), |config, setting| config.with(setting, ""))
            .with(var::ROOT_URI, std::net::Ipv4Addr::LOCALHOST)
            .with(var::ROOT_PORT, port)
            .with(var::NUM_WORKERS, workers)
            .with(var::NUM_SERVERS, servers)
    }

    /// Returns the text of a setting, if it is set.
    #[doc(hidden)]
    pub fn get(&self, setting: Setting) -> Option<&str> {
        self.values.get(setting.name).map(String::as_str)
    }

    /// Fails if [`with`](Self::with) was given a name that is not a setting.
    pub(crate) fn check_names(&self) -> Result<()> {
        let Some(setting) = self.unknown.clone() else { return Ok(()) };
        let problem = "there is no such setting; `gradmill --help` lists their variables".into();
        Err(Error::Config { setting, problem })
    }

    /// Parses a setting with `read`, if it is set. An error from `read` describes the expected
    /// value.
    pub(crate) fn parse<T>(
        &self,
        setting: Setting,
        read: impl FnOnce(&str) -> Result<T, &'static str>,
    ) -> Result<Option<T>> {
        let Some(text) = self.get(setting) else { return Ok(None) };
        read(text)
            .map(Some)
            .map_err(|wanted| setting.error(format!("expected {wanted}, got {text:?}")))
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hide = |(name, value)| (name, if name == var::TOKEN.name { "<hidden>" } else { value });
        f.debug_map().entries(self.vars().map(hide)).finish()
    }
}

impl Setting {
    /// Returns an error that names this setting by both its variable and its flag.
    pub fn error(self, problem: impl Into<String>) -> Error {
        Error::Config {
            setting: format!("{} (--{})", self.name, self.flag),
            problem: problem.into(),
        }
    }

    /// Returns the error for a setting that is required but not set.
    pub fn missing(self) -> Error {
        self.error(format!("not set. {}", self.help))
    }
}
