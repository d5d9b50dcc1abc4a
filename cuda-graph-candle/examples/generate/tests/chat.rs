//! Chat templates, in the places and dialects that models have them.

use anyhow::Result;
use serde_json::json;

use super::{Tiny, assert_refused};
use crate::chat::user_turn;

const SETTINGS: &str = "tokenizer_config.json";

fn turn(tiny: &Tiny) -> Result<String> {
    Ok(user_turn(&tiny.open()?.folder, " <a> ")?.unwrap_or_default())
}

fn render(template: &str) -> Result<String> {
    let tiny = Tiny::new()?;
    tiny.write("chat_template.jinja", template)?;
    turn(&tiny)
}

#[test]
fn a_text_starts_with_one_start_token_with_or_without_a_template() -> Result<()> {
    let tiny = Tiny::new()?;
    assert_eq!(tiny.open()?.encode("a", false)?, [0, 1]);
    let template = "{{ bos_token }}{{ messages[0].content }}\
                    {% if add_generation_prompt %} b{% endif %}";
    let settings = json!({"chat_template": template, "bos_token": "<s>"});
    tiny.write(SETTINGS, settings)?;
    assert_eq!(tiny.open()?.encode("a", false)?, [0, 1, 2]);
    assert_eq!(tiny.text(&["a"])?, "c d\n");
    assert_eq!(tiny.text(&["a", "--raw"])?, "b c d\n");
    Ok(())
}

#[test]
fn the_template_file_wins_over_the_default_of_the_settings() -> Result<()> {
    let tiny = Tiny::new()?;
    let named = |name| json!({"name": name, "template": name});
    tiny.write(SETTINGS, json!({"chat_template": [named("tool_use")]}))?;
    assert_refused(turn(&tiny), "\"default\"");
    let both = [named("tool_use"), named("default")];
    tiny.write(SETTINGS, json!({"chat_template": both}))?;
    assert_eq!(turn(&tiny)?, "default");
    tiny.write("chat_template.jinja", "file")?;
    assert_eq!(turn(&tiny)?, "file");
    Ok(())
}

#[test]
fn special_tokens_come_as_texts_or_objects_from_either_file() -> Result<()> {
    let tiny = Tiny::new()?;
    let template = "{{ bos_token }}{{ eos_token }}{{ pad_token }}";
    tiny.write("chat_template.jinja", template)?;
    let settings = json!({"bos_token": {"content": "<s>"}, "pad_token": null});
    tiny.write(SETTINGS, settings)?;
    tiny.write("special_tokens_map.json", json!({"eos_token": "</s>"}))?;
    assert_eq!(turn(&tiny)?, "<s></s>");
    Ok(())
}

#[test]
fn templates_have_the_dialect_of_transformers() -> Result<()> {
    for (template, expected) in [
        ("{{ messages[0]['content'].strip() }}", "<a>"),
        ("  {% if tools is none %}\nx\n  {% endif %}\n", "x\n"),
        ("{% if true %}\r\nx\r\n{% endif %}\r\n", "x\n"),
        ("{% for i in [1, 2] %}{{ i }}{% break %}{% endfor %}", "1"),
        ("{% generation %}x {%- endgeneration %}", "x"),
        ("{{ [1, 2] | tojson }}", "[1, 2]"),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
    ] {
        assert_eq!(render(template)?, expected, "{template}");
    }
    let raising = render("{{ raise_exception('no system turn') }}");
    assert_refused(raising, "no system turn");
    Ok(())
}

#[test]
fn a_broken_template_points_to_raw_which_works() -> Result<()> {
    let tiny = Tiny::new()?;
    tiny.write("chat_template.jinja", "{% if")?;
    assert_refused(tiny.text(&["a"]), "--raw");
    assert_eq!(tiny.text(&["a", "--raw"])?, "b c d\n");
    Ok(())
}
