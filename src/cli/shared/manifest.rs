//! Reading users' files, and judging one manifest by its CRD as the API server would.

use anyhow::{Context, Result, anyhow, ensure};
use kube::core::cel::Validator;
use regex::Regex;
use serde_json::{Value, json};
use serde_saphyr::options::DuplicateKeyPolicy;
use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

const LARGEST_FILE: u64 = 16 << 20;

/// Reads a file that must be UTF-8. The path `-` is standard input.
pub fn read_text(path: &Path) -> Result<String> {
    let (text, has_errors) = read_lossily(path)?;
    let line = || text.split('\u{fffd}').next().unwrap_or_default().matches('\n').count() + 1;
    ensure!(!has_errors, "line {} is not UTF-8, but perhaps Latin-1 or Windows-1252; save the file as UTF-8", line());
    Ok(text)
}

/// Reads a file as text, and also returns whether any bytes had to be replaced with U+FFFD.
pub fn read_lossily(path: &Path) -> Result<(String, bool)> {
    let mut bytes = Vec::new();
    let source: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    source.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, "it is larger than 16 MiB; split it");
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    Ok((text.into_owned(), has_errors))
}

/// Parses the objects in YAML or JSON text, with each List unpacked.
pub fn objects(text: &str) -> Result<Vec<Value>> {
    // The limits are those of a file with no aliases; the other options are kubectl's.
    let most = LARGEST_FILE as usize / 8;
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_documents: most, max_nodes: most, max_events: 2 * most, enforce_alias_anchor_ratio: false },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        legacy_octal_numbers: true,
        with_snippet: false,
    };
    let documents = match serde_json::Deserializer::from_str(text).into_iter().collect() {
        Ok(documents) => documents,
        Err(_) => serde_saphyr::from_multiple_with_options(text, options).map_err(explain)?,
    };
    fn unpack(mut object: Value) -> Vec<Value> {
        match object["kind"].as_str().is_some_and(|kind| kind.ends_with("List")).then(|| object["items"].take()) {
            Some(Value::Array(items)) => items.into_iter().flat_map(unpack).collect(),
            _ => vec![object],
        }
    }
    Ok(Vec::into_iter(documents).flat_map(unpack).filter(|object| !object.is_null()).collect())
}

fn explain(error: serde_saphyr::Error) -> anyhow::Error {
    use serde_saphyr::Error::{AliasError, AliasReplayLimitExceeded, Budget};
    match error {
        AliasError { error, .. } => explain(*error),
        Budget { .. } | AliasReplayLimitExceeded { .. } => {
            anyhow!("it is too large or too deep once its aliases are expanded; split it, or write them out")
        }
        error => anyhow!("it is not valid YAML or JSON: {error}"),
    }
}

/// The CRDs' schemas and CEL rules, for validating manifests with no cluster.
pub struct Rules {
    crds: [Value; 3],
    cel: Validator,
    patterns: HashMap<String, Regex>,
}

impl Rules {
    pub fn new() -> Self {
        Self { crds: crate::api::crds(), cel: Validator::new(), patterns: HashMap::new() }
    }

    /// Returns whether the object is, or is meant to be, a pool, a job or a profile.
    pub fn is_ours(&self, object: &Value) -> bool {
        let group = object["apiVersion"].as_str().unwrap_or_default().split('/').next().unwrap_or_default();
        let has_our_kind = self.crds.iter().any(|crd| crd["spec"]["names"]["kind"] == object["kind"]);
        // Another group may have a kind of the same name.
        group.contains("sandpool") || (has_our_kind && !group.contains('.'))
    }

    /// Fills in the object's defaults, and returns its faults. `old` is the object that it replaces.
    pub fn apply(&mut self, object: &mut Value, old: Option<&Value>) -> Result<Vec<String>> {
        let crd = self.crds.iter().find(|crd| crd["spec"]["names"]["kind"] == object["kind"]);
        let Some(crd) = crd.filter(|_| object["apiVersion"] == "sandpool.dev/v1alpha1") else {
            return Ok(vec![
                "apiVersion must be sandpool.dev/v1alpha1, and kind VmPool or AnalysisJob or AnalysisProfile".into(),
            ]);
        };
        let mut schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"].clone();
        // Any status is accepted, since the API server ignores the status of a manifest.
        let outside_spec =
            [("apiVersion", json!({})), ("kind", json!({})), ("metadata", metadata_schema()), ("status", json!({}))];
        schema["properties"]
            .as_object_mut()
            .context("the CRD has no properties")?
            .extend(outside_spec.map(|(key, value)| (key.into(), value)));
        schema["required"] = json!(["metadata", "spec"]);
        let mut faults = Vec::new();
        self.walk(&schema, object, "", &mut faults)?;
        if faults.is_empty()
            && let Err(errors) = self.cel.validate(&schema, object, old)
        {
            faults
                .extend(errors.into_vec().into_iter().map(|error| format!("{}: {}", error.field_path, error.message)));
        }
        Ok(faults)
    }

    /// Checks `value` and all within it against an OpenAPI schema, and fills in defaults.
    fn walk(&mut self, schema: &Value, value: &mut Value, path: &str, faults: &mut Vec<String>) -> Result<()> {
        let mut fault = |text: String| faults.push(format!("{path}: {text}"));
        if let Some(whole) = value.as_f64().filter(|number| value.is_f64() && number.fract() == 0.0) {
            *value = json!(whole as i64);
        }
        let (actual, size, bounds) = match &*value {
            Value::String(text) => {
                ("string", Some(text.chars().count() as i64), ["minLength", "maxLength", " characters"])
            }
            Value::Array(items) => ("array", Some(items.len() as i64), ["minItems", "maxItems", " items"]),
            Value::Number(number) if number.is_i64() => ("integer", number.as_i64(), ["minimum", "maximum", ""]),
            Value::Number(_) => ("number", None, [""; 3]),
            Value::Object(_) => ("object", None, [""; 3]),
            Value::Bool(_) => ("boolean", None, [""; 3]),
            Value::Null => ("null", None, [""; 3]),
        };
        let Some(expected) = schema["type"].as_str() else { return Ok(()) };
        if expected != actual {
            let cure = match (expected, actual) {
                ("string", "integer" | "number" | "boolean") => "; put it in quotes",
                ("integer" | "boolean", "string") => "; write it plainly, with no quotes or unit",
                _ => "",
            };
            fault(format!("must be of type {expected}, not {actual}{cure}"));
            return Ok(());
        }
        if let Some(n) = schema[bounds[0]].as_f64().filter(|min| size.is_some_and(|size| (size as f64) < *min)) {
            fault(format!("must be at least {n}{}", bounds[2]));
        }
        if let Some(n) = schema[bounds[1]].as_f64().filter(|max| size.is_some_and(|size| (size as f64) > *max)) {
            fault(format!("must be at most {n}{}", bounds[2]));
        }
        if schema["enum"].as_array().is_some_and(|choices| !choices.contains(value)) {
            fault(format!("must be one of {}", schema["enum"]));
        }
        if let Some((pattern, text)) = schema["pattern"].as_str().zip(value.as_str()) {
            if !self.patterns.contains_key(pattern) {
                self.patterns.insert(pattern.into(), Regex::new(pattern)?);
            }
            if !self.patterns[pattern].is_match(text) {
                fault(format!("must match {pattern}"));
            }
        }

        match value {
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.walk(&schema["items"], item, &format!("{path}[{index}]"), faults)?;
                }
            }
            Value::Object(fields) => {
                let path_of = |key: &str| format!("{path}.{key}").trim_start_matches('.').to_owned();
                let known = schema["properties"].as_object().cloned().unwrap_or_default();
                fields.retain(|_, value| !value.is_null());
                for (key, default) in known.iter().filter_map(|(key, field)| Some((key, field.get("default")?))) {
                    fields.entry(key).or_insert(default.clone());
                }
                let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
                for key in required.filter(|key| !fields.contains_key(*key)) {
                    faults.push(format!("{}: is required", path_of(key)));
                }
                for (key, value) in fields {
                    self.walk(&schema["propertyNames"], &mut json!(key), &format!("{path}: the key {key:?}"), faults)?;
                    match known.get(key).or(schema.get("additionalProperties")) {
                        Some(field) => self.walk(field, value, &path_of(key), faults)?,
                        None => faults.push(format!(
                            "{}: unknown field; here there can be {:?}",
                            path_of(key),
                            known.keys().collect::<Vec<_>>()
                        )),
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// Returns the schema that the API server demands of any object's metadata, which a CRD does not state.
fn metadata_schema() -> Value {
    use crate::api::{DNS_LABEL, DNS_NAME};
    let text = |pattern: &str, longest: u32| json!({"type": "string", "pattern": pattern, "maxLength": longest});
    let word = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?";
    let key = format!("^({}/)?{word}$", DNS_NAME.trim_matches(['^', '$']));
    let mut schema = json!({"type": "object", "required": ["name"], "properties": {
        "name": text(DNS_NAME, 253),
        "namespace": text(&format!("^$|{DNS_LABEL}"), 63),
        "labels": {"type": "object", "propertyNames": text(&key, 317), "additionalProperties": text(&format!("^({word})?$"), 63)},
        "annotations": {"type": "object", "propertyNames": text(&format!("(?i){key}"), 317), "additionalProperties": {"type": "string"}},
    }});
    let others = "generateName uid resourceVersion generation creationTimestamp deletionTimestamp deletionGracePeriodSeconds \
        finalizers ownerReferences managedFields selfLink";
    others.split_whitespace().for_each(|field| schema["properties"][field] = json!({}));
    schema
}
