//! The folders that `from_pretrained` of Transformers and PEFT loads.

use std::fs;
use std::path::{Path, PathBuf};

use gradmill_common::invalid;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// The configuration of a model or of an adapter.
pub(super) struct Pretrained {
    /// As it was given, since Python's JSON may have numbers that ours would write otherwise.
    text: String,
    is_adapter: bool,
}

impl Pretrained {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let text =
            fs::read_to_string(path).map_err(Error::io(format!("read {}", path.display())))?;
        let text = text.trim_start_matches('\u{feff}').to_owned();
        match serde_json::from_str::<Map<String, Value>>(&text) {
            Ok(config) => Ok(Self { is_adapter: config.contains_key("peft_type"), text }),
            Err(error) => invalid!("{} is no configuration in JSON: {error}", path.display()),
        }
    }

    pub(super) fn is_adapter(&self) -> bool {
        self.is_adapter
    }

    /// Makes the folder, with the configuration in it, and returns where the weights belong.
    pub(super) fn create(self, folder: &Path) -> Result<PathBuf> {
        let prefix = if self.is_adapter { "adapter_" } else { "" };
        let config = folder.join(format!("{prefix}config.json"));
        let written = fs::create_dir_all(folder).and_then(|()| fs::write(&config, self.text));
        written.map_err(Error::io(format!("write {}", config.display())))?;
        Ok(folder.join(format!("{prefix}model.safetensors")))
    }
}

/// What PEFT calls a parameter in an adapter's file, if it belongs to the adapter named "default".
pub(super) fn name_in_adapter(parameter: &str) -> Option<String> {
    let parts = Vec::from_iter(parameter.split('.'));
    let kept = parts.iter().copied().filter(|part| !["default", "modules_to_save"].contains(part));
    parts.contains(&"default").then(|| Vec::from_iter(kept).join("."))
}
