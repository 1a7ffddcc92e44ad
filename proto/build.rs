//! Compiles the `.proto` files with protox, so that building needs no `protoc`.

use std::path::Path;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=gradmill");
    let cluster = ["gradmill/cluster/scheduler.proto", "gradmill/cluster/server.proto"];
    let gateway = ["gradmill/v1/kvstore.proto"];
    let descriptors = protox::compile(cluster.iter().chain(&gateway), ["."])?;
    let out = std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?;
    std::fs::write(Path::new(&out).join("descriptors.bin"), descriptors.encode_to_vec())?;

    // `Bytes` fields let tensors be lent to and from the connection without a copy.
    let builder = || tonic_prost_build::configure().bytes(".");
    builder().compile_fds(protox::compile(cluster, ["."])?)?;
    builder()
        .codec_path("crate::codec::LimitedCodec")
        .compile_fds(protox::compile(gateway, ["."])?)?;
    Ok(())
}
