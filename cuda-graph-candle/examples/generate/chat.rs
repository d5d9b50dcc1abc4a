//! Applies a model's chat template, as transformers' `apply_chat_template` does.

use anyhow::{Context, Result, bail};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use crate::folder::Folder;

const TEMPLATE: &str = "chat_template.jinja";
const SETTINGS: &str = "tokenizer_config.json";

/// `prompt` as a user's turn that awaits an answer, or `None` if the model has no template.
pub fn user_turn(folder: &Folder, prompt: &str) -> Result<Option<String>> {
    let settings = folder.json_or_default(SETTINGS)?;
    let Some(template) = template(folder, &settings)? else {
        return Ok(None);
    };
    let mut variables = json!({
        "messages": [{"role": "user", "content": prompt}],
        "add_generation_prompt": true,
        "tools": null,
        "documents": null,
    });
    // Older models keep their special tokens in a file of their own.
    let older: Map<_, _> = folder.json_or_default("special_tokens_map.json")?;
    for (name, token) in older.iter().chain(&settings) {
        let text = token.as_str().or(token["content"].as_str());
        if let Some(text) = text.filter(|_| name.ends_with("_token")) {
            variables[name] = text.into();
        }
    }
    let text = environment()?.render_str(&plain_jinja(&template), Serde(&variables))?;
    Ok(Some(text))
}

fn template(folder: &Folder, settings: &Map<String, Value>) -> Result<Option<String>> {
    if folder.has(TEMPLATE) {
        return folder.text(TEMPLATE, |text| Ok(Some(text.into())));
    }
    match settings.get("chat_template") {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(template)) => Ok(Some(template.clone())),
        Some(Value::Array(named)) => (named.iter())
            .find(|entry| entry["name"] == "default")
            .and_then(|entry| Some(entry["template"].as_str()?.to_owned()))
            .map(Some)
            .with_context(|| format!("{SETTINGS} has no chat template named \"default\"")),
        Some(_) => bail!("`chat_template` in {SETTINGS} is neither a text nor a list"),
    }
}

/// Evens out line ends as Python's Jinja does, and disarms transformers' own `generation` tag,
/// which only marks text for training.
fn plain_jinja(template: &str) -> String {
    let mut template = template.replace("\r\n", "\n");
    for open in ["{% ", "{%- "] {
        for (tag, plain) in [("generation ", "if true "), ("endgeneration ", "endif ")] {
            template = template.replace(&format!("{open}{tag}"), &format!("{open}{plain}"));
        }
    }
    template
}

/// The settings and functions that transformers gives to a template. The time is UTC.
fn environment() -> Result<Environment<'static>> {
    let failure = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    let mut syntax = SyntaxConfig::builder();
    environment.set_syntax(syntax.trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |message: String| {
        Err::<String, _>(failure(message))
    });
    environment.add_function("strftime_now", move |format: String| {
        let now = jiff::Timestamp::now();
        jiff::fmt::strtime::format(format, now).map_err(|error| failure(error.to_string()))
    });
    Ok(environment)
}
