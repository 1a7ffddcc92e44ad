//! Compiles the `.proto` files with protox, so that building needs no `protoc`.

use std::path::Path;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=gradmill");
    let files = [
        "gradmill/cluster/scheduler.proto",
        "gradmill/cluster/server.proto",
        "gradmill/v1/kvstore.proto",
    ];
    let descriptors = protox::compile(files, ["."])?;
    let out = std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?;
    std::fs::write(Path::new(&out).join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        // `Bytes` fields let tensors be lent to and from the connection without a copy.
        .bytes(".")
        .compile_fds(descriptors)?;
    Ok(())
}
