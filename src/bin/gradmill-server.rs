//! The same as `gradmill server`.

fn main() -> std::process::ExitCode {
    gradmill::cli::main(Some(gradmill::Role::Server))
}
