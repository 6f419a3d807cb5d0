//! Decodes and validates parameters as strictly as Proxmox does.

use std::collections::BTreeMap;

use axum::http::{Method, header, request::Parts};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use super::reply::Failure;

#[derive(Clone, Copy)]
pub enum Kind {
    Bool,
    Integer,
    Vmid,
    DnsName,
    /// Text of at most this many characters.
    Text(usize),
    OneOf(&'static [&'static str]),
    List,
    RootOnly,
}

/// The parameters that an endpoint takes. A name that ends in `N` stands for any number there.
pub type Schema = &'static [(&'static str, Kind)];

#[derive(Default)]
pub struct Params(BTreeMap<String, Vec<String>>);

impl Params {
    pub fn of(pairs: &[(&str, &str)]) -> Self {
        Self(pairs.iter().map(|(name, value)| (name.to_string(), vec![value.to_string()])).collect())
    }

    pub fn decode(head: &Parts, body: &[u8]) -> Result<Self, Failure> {
        let content_type = head.headers.get(header::CONTENT_TYPE).and_then(|v| v.to_str().ok());
        let mut params = match content_type.and_then(|t| t.split(';').next()) {
            _ if !matches!(head.method, Method::POST | Method::PUT) => {
                if !body.is_empty() {
                    let message = format!("Unexpected content for method '{}'", head.method);
                    return Err(Failure::Http(501, message));
                }
                Self::default()
            }
            None | Some("application/x-www-form-urlencoded") => Self::from_form(&String::from_utf8_lossy(body)),
            Some("application/json") => Self::from_json(body)?,
            Some(other) => {
                let message = format!("upload 'Content-Type '{other}' not implemented");
                return Err(Failure::Http(506, message));
            }
        };
        params.0.extend(Self::from_form(head.uri.query().unwrap_or_default()).0);
        Ok(params)
    }

    /// Decodes a form as Proxmox does: a semicolon separates pairs too, and a second `=` ends the value.
    fn from_form(form: &str) -> Self {
        let mut params = Self::default();
        for pair in form.split(['&', ';']).filter(|pair| !pair.is_empty()) {
            let mut parts = pair.split('=').map(|part| unescape(&part.replace('+', " ")));
            let values = params.0.entry(parts.next().unwrap_or_default()).or_default();
            values.push(parts.next().unwrap_or_default());
        }
        params
    }

    fn from_json(body: &[u8]) -> Result<Self, Failure> {
        fn flatten(value: Value) -> Vec<String> {
            match value {
                Value::Null => Vec::new(),
                Value::Array(items) => items.into_iter().flat_map(flatten).collect(),
                Value::Bool(flag) => vec![u8::from(flag).to_string()],
                Value::String(text) => vec![text],
                other => vec![other.to_string()],
            }
        }
        let object: Map<String, Value> = serde_json::from_slice(body)
            .map_err(|error| Failure::Http(500, format!("malformed JSON string: {error}")))?;
        Ok(Self(object.into_iter().map(|(name, value)| (name, flatten(value))).collect()))
    }

    pub fn validate(&self, schema: Schema) -> Result<(), Failure> {
        for (name, values) in &self.0 {
            let problem = match (
                schema.iter().find(|(known, _)| {
                    known == name || known.strip_suffix('N') == Some(name.trim_end_matches(char::is_numeric))
                }),
                &values[..],
            ) {
                (None, _) => Some(
                    "property is not defined in schema and the schema does not allow \
                     additional properties"
                        .into(),
                ),
                (Some((_, Kind::List)), _) | (_, []) => None,
                (Some((_, kind)), [value]) => kind.problem(value),
                _ => Some("type check ('string') failed - got ARRAY".into()),
            };
            if let Some(problem) = problem {
                return Err(Failure::parameter(name, problem));
            }
        }
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn list(&self, name: &str) -> &[String] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.list(name).first().map(String::as_str)
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }
}

impl Kind {
    pub fn problem(self, value: &str) -> Option<String> {
        let label = |label: &str| {
            let plain = label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
            plain && !label.is_empty() && label.trim_matches('-') == label
        };
        Some(match self {
            Self::Bool if !matches!(value, "0" | "1") => {
                format!("type check ('boolean') failed - got '{value}'")
            }
            Self::Integer | Self::Vmid if value.parse::<i64>().is_err() => {
                format!("type check ('integer') failed - got '{value}'")
            }
            Self::Vmid if !matches!(value.parse(), Ok(100..=999_999_999)) => {
                "invalid format - value does not look like a valid VM ID\n".into()
            }
            Self::DnsName if !value.split('.').all(label) => {
                "invalid format - value does not look like a valid DNS name\n".into()
            }
            Self::Text(max) if value.chars().count() > max => {
                format!("value may only be {max} characters long")
            }
            Self::OneOf(all) if !all.contains(&value) => {
                let all = all.join(", ");
                format!("value '{value}' does not have a value in the enumeration '{all}'")
            }
            Self::RootOnly if value != "0" => "Only root may use this option.".into(),
            _ => return None,
        })
    }
}

pub fn missing(name: &str) -> Failure {
    Failure::parameter(name, "property is missing and it is not optional")
}

pub fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}
