//! Exports to the folder layout that `from_pretrained` of Transformers and PEFT loads.

use std::fs;
use std::path::{Path, PathBuf};

use gradmill_common::invalid;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// The configuration of a model or of an adapter.
pub(super) struct Pretrained {
    /// The JSON text as it was given. It is not serialized again, because `serde_json` may write a
    /// number differently from Python.
    text: String,
    adapter: Option<Adapter>,
}

/// A PEFT adapter.
#[derive(Debug, Clone, Copy)]
pub(super) struct Adapter {
    /// Whether the adapter also trains biases of the base model.
    has_biases: bool,
}

impl Pretrained {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let text =
            fs::read_to_string(path).map_err(Error::io(format!("read {}", path.display())))?;
        let text = text.trim_start_matches('\u{feff}').to_owned();
        let config: Map<String, Value> = serde_json::from_str(&text)
            .or_else(|error| invalid!("{} is no configuration in JSON: {error}", path.display()))?;
        if config.contains_key("num_virtual_tokens") {
            invalid!(
                "{} is for prompt learning, which only PEFT's save_pretrained can export",
                path.display()
            );
        }
        let has_biases =
            config.get("bias").and_then(Value::as_str).is_some_and(|bias| bias != "none");
        Ok(Self {
            adapter: config.contains_key("peft_type").then_some(Adapter { has_biases }),
            text,
        })
    }

    pub(super) fn adapter(&self) -> Option<Adapter> {
        self.adapter
    }

    /// Creates the folder, writes the configuration into it, and returns the path for the weights.
    pub(super) fn create(&self, folder: &Path) -> Result<PathBuf> {
        let prefix = if self.adapter.is_some() { "adapter_" } else { "" };
        let config = folder.join(format!("{prefix}config.json"));
        let written = fs::create_dir_all(folder).and_then(|()| fs::write(&config, &self.text));
        written.map_err(Error::io(format!("write {}", config.display())))?;
        Ok(folder.join(format!("{prefix}model.safetensors")))
    }
}

impl Adapter {
    /// Returns the name under which PEFT saves a parameter, or `None` if the parameter does not
    /// belong to the adapter named "default".
    pub(super) fn name_of(self, parameter: &str) -> Option<String> {
        let parts = Vec::from_iter(parameter.split('.'));
        let is_in_adapter =
            parts.contains(&"default") || (self.has_biases && parts.ends_with(&["bias"]));
        let kept = parts.into_iter().filter(|part| !["default", "modules_to_save"].contains(part));
        is_in_adapter.then(|| Vec::from_iter(kept).join("."))
    }
}
