//! The same as `gradmill worker`.

fn main() -> std::process::ExitCode {
    gradmill::cli::main(Some(gradmill::Role::Worker))
}
