//! A model's `generation_config.json`: where its texts end, and how it is meant to be sampled.

use cuda_graph_candle::decode::Sampling;
use serde::Deserialize;
use serde_json::{Map, Value};

/// Keys that change the text but are not applied here, each with the value that does nothing.
const UNAPPLIED: [(&str, f64); 7] = [
    ("repetition_penalty", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_p", 0.0),
    ("typical_p", 1.0),
    ("num_beams", 1.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
];
/// The same for keys that hold a list.
const UNAPPLIED_LISTS: [&str; 3] = ["stop_strings", "suppress_tokens", "bad_words_ids"];

#[derive(Default, Deserialize)]
pub struct GenerationConfig {
    eos_token_id: Option<EndTokens>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "`eos_token_id` must be a token or a list of tokens"
)]
enum EndTokens {
    One(u32),
    Several(Vec<u32>),
}

/// The options that override the model's sampling.
#[derive(Debug, clap::Args)]
pub struct SamplingArgs {
    /// How random the text is; 0 always takes the likeliest token [default: the model's, or 0]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens
    #[arg(long, value_name = "K", requires = "temperature")]
    top_k: Option<usize>,
    /// Draw from the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", requires = "temperature")]
    top_p: Option<f32>,
    /// The start of the random numbers
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl GenerationConfig {
    pub fn end_tokens(&self) -> Option<&[u32]> {
        self.eos_token_id.as_ref().map(|tokens| match tokens {
            EndTokens::One(token) => std::slice::from_ref(token),
            EndTokens::Several(tokens) => tokens,
        })
    }

    /// What `args` say, and else what the model does.
    pub fn sampling(&self, args: &SamplingArgs) -> Sampling {
        // The defaults are transformers', for which a top-k of 0 keeps every token.
        let (temperature, top_k, top_p) = if self.do_sample == Some(true) {
            let top_k = Some(self.top_k.unwrap_or(50)).filter(|&k| k > 0);
            (self.temperature.unwrap_or(1.0), top_k, self.top_p)
        } else {
            (0.0, None, None)
        };
        let sampling = Sampling::default()
            .temperature(args.temperature.unwrap_or(temperature))
            .seed(args.seed);
        let sampling = (args.top_k.or(top_k)).map_or(sampling, |k| sampling.top_k(k));
        (args.top_p.or(top_p)).map_or(sampling, |p| sampling.top_p(p))
    }

    /// The keys with which transformers would generate another text.
    pub fn unapplied(&self) -> Vec<&'static str> {
        let numbers = UNAPPLIED.into_iter().filter_map(|(key, neutral)| {
            (self.others.get(key)?.as_f64()? != neutral).then_some(key)
        });
        let is_set = |key: &&str| self.others.get(*key).is_some_and(|list| !list.is_null());
        numbers
            .chain(UNAPPLIED_LISTS.into_iter().filter(is_set))
            .collect()
    }
}
