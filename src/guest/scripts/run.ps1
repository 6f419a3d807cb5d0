# Runs the command in $work if $ticket is unused, or else waits for whoever used it. Then reports.
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
function Get-Path($name) { [IO.Path]::Combine($state, $name) }
function Open-File($name, $mode, $access) { New-Object IO.FileStream (Get-Path $name), $mode, $access, 'ReadWrite', 1 }
function Exit-Lost($why) { [Console]::Out.WriteLine("sandpool lost $why"); exit }

function Invoke-Prepared($stdout, $stderr) {
    $parts = [IO.Directory]::GetFiles($state, 'part.*') | Sort-Object | ForEach-Object { [IO.File]::ReadAllText($_) }
    $lines = (-join $parts).Split("`n")
    $program, $words = $lines[0, 1] | ForEach-Object { [Text.Encoding]::UTF8.GetString([Convert]::FromBase64String($_)) }
    $stdin = [Convert]::FromBase64String($lines[2])

    [Environment]::CurrentDirectory = $work
    $start = New-Object Diagnostics.ProcessStartInfo
    $start.FileName, $start.Arguments, $start.UseShellExecute = $program, $words, $false
    $start.RedirectStandardInput = $start.RedirectStandardOutput = $start.RedirectStandardError = $true
    try {
        $process = [Diagnostics.Process]::Start($start)
    } catch {
        $message = [Text.Encoding]::UTF8.GetBytes("${program}: $($_.Exception.GetBaseException().Message)`n")
        $stderr.Write($message, 0, $message.Length)
        return 127
    }
    $copies = $process.StandardOutput.BaseStream.CopyToAsync($stdout), $process.StandardError.BaseStream.CopyToAsync($stderr)
    # A program need not read its input.
    try {
        $process.StandardInput.BaseStream.Write($stdin, 0, $stdin.Length)
        $process.StandardInput.Close()
    } catch { }
    $process.WaitForExit()
    # A child that lives on keeps the pipes open.
    $copies | ForEach-Object { $null = $_.Wait(5000) }
    $process.ExitCode
}

# The ticket stays locked while the command runs, and the system unlocks it if this script dies.
$lock = $null
while (-not $lock) {
    if (-not [IO.File]::Exists((Get-Path "ticket.$ticket"))) { Exit-Lost 'its files in the guest are gone' }
    try {
        $lock = [IO.File]::Open((Get-Path "ticket.$ticket"), 'Open', 'ReadWrite', 'None')
    } catch [IO.IOException] {
        Start-Sleep -Milliseconds 500
    }
}
if ($lock.Length -eq 0) {
    # Through to the disk, so that a restart cannot undo it.
    $lock.WriteByte(1)
    $lock.Flush($true)
    $code = Invoke-Prepared (Open-File 'stdout' 'Create' 'Write') (Open-File 'stderr' 'Create' 'Write')
    [IO.File]::WriteAllText((Get-Path 'code'), "$code")
}

if (-not [IO.File]::Exists((Get-Path 'code'))) { Exit-Lost 'the guest has restarted, or the script that ran it was killed' }
[Console]::Out.WriteLine("sandpool exit $([IO.File]::ReadAllText((Get-Path 'code')))")
foreach ($stream in 'stdout', 'stderr') {
    $file = Open-File $stream 'Open' 'Read'
    $file.Position = [Math]::Max([long]0, $file.Length - 4100)
    $tail = (New-Object IO.BinaryReader $file).ReadBytes(4100)
    [Console]::Out.WriteLine(".$([Convert]::ToBase64String($tail))")
}
