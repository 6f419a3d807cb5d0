//! `sandpool crds` prints the CustomResourceDefinitions as YAML.

use std::io::Write;

pub fn run() -> anyhow::Result<()> {
    for crd in crate::api::crds() {
        write!(std::io::stdout(), "---\n{}", serde_yaml::to_string(&crd)?)?;
    }
    Ok(())
}
