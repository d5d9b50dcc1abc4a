//! From a model's folder to its text.

use std::collections::HashMap;
use std::fs;

use anyhow::Result;
use candle_core::safetensors;
use clap::Parser;
use cuda_graph_candle::decode::Sampling;
use serde_json::json;

use super::{Tiny, assert_refused, tensors};
use crate::Args;

const INDEX: &str = "model.safetensors.index.json";

#[test]
fn a_file_that_is_missing_or_damaged_is_named() -> Result<()> {
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        let tiny = Tiny::new()?;
        fs::remove_file(tiny.path(name))?;
        assert_refused(tiny.text(&["a"]), name);
    }
    for name in [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ] {
        let tiny = Tiny::new()?;
        tiny.write(name, "<html>")?;
        assert_refused(tiny.text(&["a"]), name);
    }
    Ok(())
}

#[test]
fn a_clone_without_git_lfs_is_named_as_such() -> Result<()> {
    let tiny = Tiny::new()?;
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    tiny.write("model.safetensors", pointer)?;
    assert_refused(tiny.text(&["a"]), "git lfs pull");
    Ok(())
}

#[test]
fn files_that_were_saved_on_windows_mean_the_same() -> Result<()> {
    let utf16: fn(&str) -> Vec<u8> =
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for encode in [utf16, |text| text.into()] {
        let tiny = Tiny::new()?;
        tiny.write("chat_template.jinja", "{% if true %}\nb{% endif %}\n")?;
        for name in ["config.json", "tokenizer.json", "chat_template.jinja"] {
            let text = fs::read_to_string(tiny.path(name))?.replace('\n', "\r\n");
            fs::write(tiny.path(name), encode(&format!("\u{FEFF}{text}")))?;
        }
        assert_eq!(tiny.open()?.encode("a", false)?, [2]);
        fs::write(tiny.path("chat_template.jinja"), b"caf\xE9")?;
        assert_refused(tiny.text(&["a"]), "not valid UTF-8");
    }
    Ok(())
}

#[test]
fn weights_under_another_name_are_read_unless_there_are_two_sets() -> Result<()> {
    let tiny = Tiny::new()?;
    fs::rename(
        tiny.path("model.safetensors"),
        tiny.path("mine.safetensors"),
    )?;
    tiny.write("._mine.safetensors", "not a model")?;
    assert_eq!(tiny.text(&["a"])?, "b c d\n");
    fs::copy(tiny.path("mine.safetensors"), tiny.path("old.safetensors"))?;
    assert_refused(tiny.text(&["a"]), "in old.safetensors and in another");
    Ok(())
}

#[test]
fn the_end_tokens_of_the_generation_config_replace_those_of_the_model() -> Result<()> {
    let tiny = Tiny::new()?;
    assert_eq!(tiny.text(&["a"])?, "b c d\n");
    for (ends, text) in [
        (json!([9, 3]), "b c\n"),
        (json!(6), "b c d e\n"),
        (json!(null), "b c d\n"),
    ] {
        tiny.write("generation_config.json", json!({"eos_token_id": ends}))?;
        assert_eq!(tiny.text(&["a"])?, text);
    }
    tiny.write("generation_config.json", json!({"eos_token_id": "</s>"}))?;
    assert_refused(tiny.text(&["a"]), "`eos_token_id`");
    Ok(())
}

#[test]
fn sampling_is_the_models_unless_an_option_says_otherwise() -> Result<()> {
    let tiny = Tiny::new()?;
    let sampling = |config, args: &[&str]| -> Result<_> {
        tiny.write("generation_config.json", config)?;
        let args = Args::try_parse_from([&["generate"], args].concat())?;
        Ok(tiny.open()?.generation.sampling(&args.sampling))
    };
    let at = |temperature| Sampling::default().temperature(temperature);
    let llama3 = json!({"do_sample": true, "temperature": 0.6, "top_p": 0.9});
    assert_eq!(sampling(llama3.clone(), &[])?, at(0.6).top_k(50).top_p(0.9));
    let args = ["--temperature=2", "--top-k=3"];
    assert_eq!(sampling(llama3, &args)?, at(2.0).top_k(3).top_p(0.9));
    let unfiltered = json!({"do_sample": true, "top_k": 0});
    assert_eq!(sampling(unfiltered, &[])?, at(1.0));
    let off = json!({"temperature": 0.6});
    assert_eq!(sampling(off, &[])?, Sampling::greedy());
    Ok(())
}

#[test]
fn settings_that_are_not_applied_are_listed() -> Result<()> {
    let tiny = Tiny::new()?;
    let config = json!({"repetition_penalty": 1.1, "num_beams": 1, "stop_strings": ["."]});
    tiny.write("generation_config.json", config)?;
    let unapplied = tiny.open()?.generation.unapplied();
    assert_eq!(unapplied, ["repetition_penalty", "stop_strings"]);
    Ok(())
}

#[test]
fn only_the_shards_that_the_index_names_are_read() -> Result<()> {
    let tiny = Tiny::new()?;
    tiny.write("leftover.safetensors", "not a model")?;
    assert_eq!(tiny.text(&["a"])?, "b c d\n");

    fs::remove_file(tiny.path("model.safetensors"))?;
    let (layer, rest): (HashMap<_, _>, _) =
        (tensors()?.into_iter()).partition(|(name, _)| name.contains("layers"));
    let mut files = HashMap::new();
    for (file, tensors) in [("1.safetensors", &layer), ("2.safetensors", &rest)] {
        safetensors::save(tensors, tiny.path(file))?;
        files.extend(tensors.keys().map(|name| (name, file)));
    }
    tiny.write(INDEX, json!({"weight_map": files}))?;
    assert_eq!(tiny.text(&["a"])?, "b c d\n");

    fs::remove_file(tiny.path("2.safetensors"))?;
    assert_refused(tiny.text(&["a"]), "2.safetensors");
    tiny.write(INDEX, json!({"weight_map": {"x": "../1.safetensors"}}))?;
    assert_refused(tiny.text(&["a"]), "outside");
    Ok(())
}

#[test]
fn a_bad_byte_is_a_replacement_character_and_the_text_goes_on() -> Result<()> {
    let text = Tiny::new()?.text(&["e", "--max-tokens=9"])?;
    assert_eq!(text, "\n\u{FFFD} f€ g h\n");
    Ok(())
}

#[test]
fn a_character_that_is_cut_short_is_not_lost() -> Result<()> {
    let text = Tiny::new()?.text(&["f", "--max-tokens=1"])?;
    assert_eq!(text, "\u{FFFD}\n");
    Ok(())
}
