//! The values of a VM's options, such as `virtio=BC:24:11:00:00:01,bridge=vmbr0`.

use serde_json::Value;

#[derive(Clone, Debug, Default)]
pub struct Properties(pub String);

impl Properties {
    pub fn of(value: &Value) -> Self {
        Self(value.as_str().map_or_else(|| value.to_string(), Into::into))
    }

    fn parts(&self) -> impl Iterator<Item = &str> {
        self.0.split(',').map(str::trim)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.parts().find_map(|property| property.strip_prefix(key)?.strip_prefix('='))
    }

    /// Returns the one property of an option that may be written without its key.
    pub fn main(&self, key: &str) -> Option<&str> {
        self.get(key).or(self.parts().find(|property| !property.contains('=')))
    }

    pub fn without(&self, key: &str) -> Self {
        Self(Vec::from_iter(self.parts().filter(|property| property.split('=').next() != Some(key))).join(","))
    }

    pub fn with(&self, key: &str, value: &str) -> Self {
        Self(format!("{},{key}={value}", self.without(key).0))
    }
}

pub fn is_on(value: Option<&str>) -> bool {
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Returns an option's key without its number: `net` for `net0`.
pub fn family(key: &str) -> &str {
    key.trim_end_matches(|c: char| c.is_ascii_digit())
}
