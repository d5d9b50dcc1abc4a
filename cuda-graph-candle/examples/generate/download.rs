//! Fetches SmolLM2-135M-Instruct.

use std::path::PathBuf;

use crate::hub::{File, Hub, Model};

const SMOLLM2: Model = Model {
    name: "HuggingFaceTB/SmolLM2-135M-Instruct",
    revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    files: &[
        File {
            name: "config.json",
            size: 861,
            sha256: "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a",
        },
        File {
            name: "generation_config.json",
            size: 132,
            sha256: "87b916edaaab66b3899b9d0dd0752727dff6666686da0504d89ae0a6e055a013",
        },
        File {
            name: "tokenizer_config.json",
            size: 3764,
            sha256: "4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df",
        },
        File {
            name: "tokenizer.json",
            size: 2_104_556,
            sha256: "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c",
        },
        File {
            name: "model.safetensors",
            size: 269_060_552,
            sha256: "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
        },
    ],
};

/// The model's folder, after downloading what it lacks.
pub fn folder() -> anyhow::Result<PathBuf> {
    let hub = Hub::from_env()?;
    for file in SMOLLM2.files {
        hub.cached(&SMOLLM2, file.name)?;
    }
    Ok(hub.folder(&SMOLLM2))
}
