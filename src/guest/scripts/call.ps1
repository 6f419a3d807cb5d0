# Does what the JSON on standard input asks, for at most $seconds. Its own input is the pieces in $state, which must
# have $sha256. What keeps it from its work goes to $state/fault, so that it is not taken for something the command did.
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
function Get-Path($name) { [IO.Path]::Combine($state, $name) }
function Exit-Fault($kind, $why) { [IO.File]::WriteAllText((Get-Path 'fault'), "$kind $why"); exit 1 }
trap {
    $cause = $_.Exception.GetBaseException()
    $kind = switch -Regex ("$($cause.GetType().Name) $($cause.NativeErrorCode)") {
        'NotFoundException|Win32Exception [23]$' { 'NotFound' }
        'UnauthorizedAccess|Win32Exception (5|13)$' { 'PermissionDenied' }
        default { if ($cause.Message -match 'denied') { 'PermissionDenied' } else { 'Failed' } }
    }
    Exit-Fault $kind $cause.Message
}

function Open-Input {
    $joined = New-Object IO.FileStream (Get-Path 'input'), 'Create', 'ReadWrite', 'None', 65536, 'DeleteOnClose'
    foreach ($piece in [IO.Directory]::GetFiles($state, 'in.*') | Sort-Object) {
        $bytes = [IO.File]::ReadAllBytes($piece)
        $joined.Write($bytes, 0, $bytes.Length)
        [IO.File]::Delete($piece)
    }
    $joined.Position = 0
    $hash = [BitConverter]::ToString([Security.Cryptography.SHA256]::Create().ComputeHash($joined)).Replace('-', '')
    if ($sha256 -and $hash -ne $sha256) { Exit-Fault Failed "the input did not arrive whole; the guest's disk may be full" }
    $joined.Position = 0
    $joined
}

function Invoke-Program($source) {
    $start = New-Object Diagnostics.ProcessStartInfo $call.words[0], $call.words[1]
    $start.UseShellExecute, $start.RedirectStandardInput = $false, $true
    foreach ($variable in $call.env.PSObject.Properties) { $start.EnvironmentVariables[$variable.Name] = $variable.Value }
    $process, $clock = [Diagnostics.Process]::Start($start), [Diagnostics.Stopwatch]::StartNew()
    # A program need not read its input.
    $feed = $source.CopyToAsync($process.StandardInput.BaseStream)
    while (-not $process.WaitForExit(20)) {
        if ($feed.IsCompleted) { try { $process.StandardInput.Close() } catch { } }
        if ($seconds -and $clock.Elapsed.TotalSeconds -gt [long]$seconds) {
            # Windows PowerShell cannot end a tree of processes by itself.
            try { $process.Kill($true) } catch { $null = taskkill.exe /T /F /PID $process.Id }
            Exit-Fault TimedOut "it did not end in $seconds s"
        }
    }
    exit $process.ExitCode
}

$call = (New-Object IO.StreamReader ([Console]::OpenStandardInput()), ([Text.Encoding]::UTF8)).ReadToEnd() | ConvertFrom-Json
$source = Open-Input
if ($call.cwd) { [Environment]::CurrentDirectory = $call.cwd }
if ($call.verb -eq 'exec') { Invoke-Program $source }
$path = [IO.Path]::GetFullPath($call.words[0])
if ([IO.Directory]::Exists($path)) { Exit-Fault IsAFolder 'Is a directory' }
if ($call.verb -eq 'read') {
    $source, $target = [IO.File]::Open($path, 'Open', 'Read', 'ReadWrite'), [Console]::OpenStandardOutput()
    if ($source.Length -gt $call.limit) { Exit-Fault TooLarge "It has $($source.Length) bytes, and the limit is $($call.limit)" }
} else {
    $null = [IO.Directory]::CreateDirectory([IO.Path]::GetDirectoryName($path))
    $target = [IO.File]::Create($path)
}
$source.CopyTo($target)
$target.Close()
