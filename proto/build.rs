//! Compiles the `.proto` files with protox, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=gradmill");
    let files = ["gradmill/cluster/scheduler.proto", "gradmill/cluster/server.proto"];
    tonic_prost_build::configure()
        // `Bytes` fields let tensors be lent to and from the connection without a copy.
        .bytes(".")
        .compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}
